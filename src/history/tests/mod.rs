mod keeping;
mod replays;
mod terms;
mod traces;
mod week;
