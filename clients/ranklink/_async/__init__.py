"""How the library waits: one implementation for blocking and asyncio calls, and one thread."""
