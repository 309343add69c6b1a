"""Thin adapters. This is the only code that imports a framework."""
