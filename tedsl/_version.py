"""The release number, in a module of its own so that packaging can read it without imports."""

VERSION = "0.1.0"
