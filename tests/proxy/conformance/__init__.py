"""What the proxy does, seen from outside: real clients in a trial, and real servers."""
