"""Everything between ranks: messages, shared memory, collective checks, and ending a job that cannot go on."""
