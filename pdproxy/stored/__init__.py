"""Stored Responses: what lets a client send `previous_response_id` to engines that keep no state."""
