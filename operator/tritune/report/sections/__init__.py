"""The tables, charts and sentences that the formats share."""
