from configparser import ConfigParser

from setuptools import setup


def listed(packages):
    return [line for line in packages.splitlines() if line]


settings = ConfigParser()
settings.read("settings.ini")
setup(
    install_requires=listed(settings["requirements"]["install"]),
    extras_require={extra: listed(packages) for extra, packages in settings["extras"].items()},
)
