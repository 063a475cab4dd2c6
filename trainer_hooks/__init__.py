"""One line of measurement for each training framework. A module imports only its own."""
