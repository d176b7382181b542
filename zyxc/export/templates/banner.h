// Written by `zyxc export` from {{ origin | string }}.
