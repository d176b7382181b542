-- Rows are only ever added or removed, and every key is the same in every database. To merge two
-- databases is therefore to take the union of their rows.

CREATE TABLE devices (
    fingerprint TEXT NOT NULL PRIMARY KEY,
    backend TEXT NOT NULL,
    description TEXT NOT NULL
);

CREATE TABLE kernels (
    key TEXT NOT NULL PRIMARY KEY,  -- names the content, and the version of what generated it
    family TEXT NOT NULL,
    sizes TEXT NOT NULL,  -- a JSON array of positive integers
    description TEXT NOT NULL
);

CREATE TABLE trials (
    identity TEXT NOT NULL PRIMARY KEY,  -- random, and kept when the trial is copied elsewhere
    kernel TEXT NOT NULL REFERENCES kernels,
    device TEXT NOT NULL REFERENCES devices,
    schedule TEXT NOT NULL,  -- a JSON object
    origin TEXT NOT NULL,
    verdict TEXT NOT NULL,
    detail TEXT NOT NULL,
    seconds REAL,  -- scaled so that the trials of one kernel on one device compare
    samples TEXT NOT NULL,  -- a JSON array of seconds, as the clock gave them
    finished REAL NOT NULL,  -- seconds since 1970
    CHECK ((verdict = 'ok') = (seconds IS NOT NULL)),
    CHECK (seconds > 0)
);

CREATE INDEX trials_by_kernel ON trials (kernel, device, seconds);

CREATE INDEX kernels_by_family ON kernels (family);

-- What each finished search of a whole program chose, so that no other cache has to search again.

CREATE TABLE searches (
    identity TEXT NOT NULL PRIMARY KEY,
    program TEXT NOT NULL,  -- names the graph, and the rules and patterns in force
    device TEXT NOT NULL REFERENCES devices,
    effort REAL NOT NULL,  -- the seconds that it was allowed, with those of the searches it resumed
    outcome TEXT NOT NULL,  -- a JSON object
    finished REAL NOT NULL
);

CREATE INDEX searches_by_program ON searches (program, device);
