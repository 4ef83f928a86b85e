from configparser import ConfigParser

from setuptools import setup

settings = ConfigParser()
settings.read("settings.ini")
setup(
    install_requires=settings["requirements"]["install"].strip().splitlines(),
    extras_require={extra: packages.strip().splitlines() for extra, packages in settings["extras"].items()},
)
