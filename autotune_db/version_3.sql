-- A digest of the code that each trial checked and timed. Earlier trials do not say, so they vouch
-- for no code, and their schedules are only starting points.

ALTER TABLE trials ADD COLUMN code TEXT NOT NULL DEFAULT '';
