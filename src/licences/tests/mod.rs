//! The fixtures are made up in the tools' shapes; no vendor's tool wrote them.

mod damage;
mod formats;
mod sources;

use super::{Format, Options, Report};

const FLEXLM: &str = include_str!("../formats/fixtures/flexlm.txt");
const RLM: &str = include_str!("../formats/fixtures/rlm.txt");
const LMX: &str = include_str!("../formats/fixtures/lmx.txt");
const DSLS: &str = include_str!("../formats/fixtures/dsls.txt");
const LSDYNA: &str = include_str!("../formats/fixtures/lsdyna.txt");
const PROMETHEUS: &str = include_str!("../formats/fixtures/prometheus.txt");

const FIXTURES: [(Format, &str); 6] = [
    (Format::Flexlm, FLEXLM),
    (Format::Rlm, RLM),
    (Format::Lmx, LMX),
    (Format::Dsls, DSLS),
    (Format::Lsdyna, LSDYNA),
    (Format::Prometheus, PROMETHEUS),
];

fn read(format: Format, text: &str) -> anyhow::Result<Report> {
    format.read(text, &Options::default())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: anyhow::Result<T>, cause: &str) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(error.contains(cause), "{error}");
}
