"""Runs schedules: a back end does the passes and a transport the exchanges, in memory that is owned here."""
