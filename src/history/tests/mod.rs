mod keeping;
mod replays;
mod traces;
mod week;
