"""Adapters. Only this package imports a framework, and it has no recovery logic."""
