"""What several rules use to find a cause and to put it into words."""
