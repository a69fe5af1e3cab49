"""One module per image format. Each is imported only when `tasks.formats.registry` selects it."""
