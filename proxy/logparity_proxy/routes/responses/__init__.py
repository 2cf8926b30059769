"""The Responses API as a form of chat: `request` reads one as a chat request, and `rendering` writes its reply."""
