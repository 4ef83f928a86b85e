from configparser import ConfigParser

from setuptools import setup

settings = ConfigParser()
settings.read("settings.ini")
setup(
    install_requires=settings["requirements"]["install"].split(),
    extras_require={extra: packages.split() for extra, packages in settings["extras"].items()},
)
