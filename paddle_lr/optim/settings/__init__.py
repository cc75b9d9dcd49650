"""What each parameter gets. Nothing here updates a weight."""
