"""From run folders to one page that needs no network. It imports no torch."""
