"""The cost of every command and public function."""
