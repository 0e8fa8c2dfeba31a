"""Moving bytes between peers, and agreeing with them. Nothing here knows about axes."""
