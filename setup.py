"""Lets tools that expect a setup.py build the project. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
