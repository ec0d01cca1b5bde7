"""Holds the one class whose place is fixed by runs that exist."""
