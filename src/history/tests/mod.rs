mod keeping;
mod replays;
mod traces;
