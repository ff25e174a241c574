"""Reports: built as JSON-ready data, then shown as text. Only this package imports rich."""
