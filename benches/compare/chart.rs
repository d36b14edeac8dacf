//! A bar chart of pods bound per second.

use crate::results::{BERTH, Results, figure};
use crate::throughput::RATE;

const LABELS: f64 = 170.0;
const BARS: f64 = 440.0;

pub fn draw(results: &Results, works: &[String]) -> String {
    let rates = || results.0.iter().filter(|series| series.measure == RATE && works.contains(&series.work));
    let scale = BARS / rates().map(|series| series.median()).fold(1.0, f64::max);
    let (mut shapes, mut y) = (String::new(), 0);
    for work in works {
        y += 34;
        shapes += &format!("<text x='12' y='{y}' font-weight='bold'>{work}: pods bound per second</text>\n");
        for series in rates().filter(|series| series.work == *work) {
            y += 26;
            let (width, colour) = (series.median() * scale, if series.who == BERTH { "#1f6feb" } else { "#afb8c1" });
            shapes += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{}</text><rect x='{LABELS}' y='{}' width='{width:.0}' height='18' fill='{colour}'/><text x='{:.0}' y='{y}'>{}</text>\n",
                LABELS - 8.0,
                series.who,
                y - 14,
                LABELS + width + 6.0,
                figure(series.median()),
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='{}' font-family='sans-serif' font-size='14' fill='#1f2328'>\n<rect width='100%' height='100%' fill='#fff'/>\n{shapes}</svg>\n",
        y + 22
    )
}
