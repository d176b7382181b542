-- The cost model's seconds for each trial's schedule, so that the model can be fitted to the times.
-- From this version on, a search's outcome may also hold schedules.

ALTER TABLE trials ADD COLUMN estimate REAL;
