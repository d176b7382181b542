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
