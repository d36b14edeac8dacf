//! The decisions, on states built by hand.

mod fair_share;
mod gangs;
mod gate;
mod line;
mod nodeless;
mod offers;
mod outside;
mod outside_users;
mod preemption;
mod samples;
mod selectors;
mod set_aside;
mod time;
mod tokens;
mod uncounted;
mod units;
