"""Small pieces that every part may use."""
