//! Text for people: colour, wrapping and tables, with nothing in it that a terminal would obey.

mod live;
mod table;
mod text;

use std::io::{IsTerminal, Write};

pub use self::live::LiveScreen;
pub use self::table::{Column, Table};
pub use self::text::{Style, Text, harmless, harmless_json};

/// What standard output can show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Screen {
    /// Columns. Without a terminal there is no limit, so that each row stays one line for `grep`.
    pub width: usize,
    /// Rows, if it is a terminal that can be drawn on again.
    pub height: Option<usize>,
    pub colour: bool,
    pub unicode: bool,
}

impl Screen {
    pub const PLAIN: Self = Self { width: usize::MAX, height: None, colour: false, unicode: false };
    /// Anything narrower is laid out as this, and the terminal folds the lines.
    const NARROWEST: usize = 30;

    pub fn detect() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable).unwrap_or_default();
        let unicode = locale.to_lowercase().replace('-', "").contains("utf8");
        if !std::io::stdout().is_terminal() {
            return Self { unicode, ..Self::PLAIN };
        }
        let size = terminal_size::terminal_size_of(std::io::stdout());
        let (width, height) = size.map_or((80, 24), |(width, height)| (width.0.into(), height.0.into()));
        let capable = variable("TERM").is_some_and(|term| term != "dumb");
        Self {
            width: Self::NARROWEST.max(width),
            height: capable.then_some(height),
            colour: capable && variable("NO_COLOR").is_none(),
            unicode,
        }
    }

    /// The screen that is left beside a margin.
    pub fn narrowed(self, margin: usize) -> Self {
        Self { width: self.width.saturating_sub(margin).max(1), ..self }
    }

    pub fn glyph(self, unicode: &'static str, ascii: &'static str) -> &'static str {
        if self.unicode { unicode } else { ascii }
    }

    pub fn paint(self, lines: &[Text]) -> String {
        lines.iter().map(|line| line.paint(self.colour) + "\n").collect()
    }
}

/// Writes to standard output. A reader that stops early, as `head` does, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
