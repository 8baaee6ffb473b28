"""The peer benchmark: numasteer beside what an administrator could use instead."""
