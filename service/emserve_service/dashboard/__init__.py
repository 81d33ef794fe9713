"""The pages at `/`. The server renders all of them, charts' figures included; scripts draw and refresh."""
