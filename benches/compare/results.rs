//! Collects each run's figures, and reports medians and ratios.

pub const BERTH: &str = "Berth";
pub const BEFORE_SCHEDULING: &str = "Berth, before scheduling";

pub struct Series {
    pub work: String,
    pub measure: &'static str,
    pub who: &'static str,
    values: Vec<f64>,
}

#[derive(Default)]
pub struct Results(Vec<Series>);

/// The smallest value that at least this share of the values do not exceed.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}

impl Series {
    pub fn median(&self) -> f64 {
        quantile(&self.values, 0.5)
    }
}

impl Results {
    pub fn record(&mut self, work: &str, measure: &'static str, who: &'static str, value: f64) {
        eprintln!("{work}: {who}: {} {measure}", figure(value));
        match self
            .0
            .iter_mut()
            .find(|series| (series.work.as_str(), series.measure, series.who) == (work, measure, who))
        {
            Some(series) => series.values.push(value),
            None => self.0.push(Series { work: work.into(), measure, who, values: vec![value] }),
        }
    }

    pub fn table(&self) -> String {
        let mut table =
            "| Work | Measure | Who | Median | Range | Berth ÷ this |\n|---|---|---|---|---|---|\n".to_owned();
        for series @ Series { work, measure, who, values } in &self.0 {
            let berth = self.0.iter().find(|ours| (&ours.work, ours.measure, ours.who) == (work, measure, BERTH));
            let ratio = berth
                .filter(|_| *who != BERTH && series.median() > 0.0)
                .map(|berth| figure(berth.median() / series.median()))
                .unwrap_or_default();
            let [median, low, high] = [0.5, 0.0, 1.0].map(|share| figure(quantile(values, share)));
            table += &format!("| {work} | {measure} | {who} | {median} | {low} to {high} | {ratio} |\n");
        }
        table
    }
}

fn figure(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
