//! One line of styled text. Every way in goes through [`harmless`].

use std::fmt::Write;

use unicode_width::UnicodeWidthChar;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Plain,
    Strong,
    Faint,
    Good,
    Warning,
    Alarm,
    Accent,
}

impl Style {
    pub fn of(self, text: impl AsRef<str>) -> Text {
        Text(harmless(text.as_ref()).chars().map(|c| (self, c)).collect())
    }

    fn code(self) -> &'static str {
        match self {
            Self::Plain => "0",
            Self::Strong => "0;1",
            Self::Faint => "0;2",
            Self::Good => "0;32",
            Self::Warning => "0;33",
            Self::Alarm => "0;1;31",
            Self::Accent => "0;36",
        }
    }
}

/// Control characters, and the invisible ones that reorder, break or hide text.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// Spells out whatever a terminal would act on instead of showing.
pub fn harmless(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if is_unsafe(c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
        safe
    })
}

/// The same JSON value. An encoder escapes only the first 32 control characters.
pub fn harmless_json(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut safe, c| {
        if c != '\n' && is_unsafe(c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
        safe
    })
}

type Cell = (Style, char);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Text(Vec<Cell>);

impl<T: AsRef<str>> From<T> for Text {
    fn from(text: T) -> Self {
        Style::Plain.of(text)
    }
}

impl<T: Into<Text>> std::ops::Add<T> for Text {
    type Output = Self;

    fn add(mut self, more: T) -> Self {
        self.0.extend(more.into().0);
        self
    }
}

fn width_of(cells: &[Cell]) -> usize {
    cells.iter().map(|(_, c)| c.width().unwrap_or(0)).sum()
}

/// How many of the cells fit in `width` columns.
fn fitting<'a>(cells: impl Iterator<Item = &'a Cell>, width: usize) -> usize {
    let mut used = 0;
    cells
        .take_while(|(_, c)| {
            used += c.width().unwrap_or(0);
            used <= width
        })
        .count()
}

impl Text {
    pub fn spaces(count: usize) -> Self {
        Self(vec![(Style::Plain, ' '); count])
    }

    pub fn join(parts: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        parts.into_iter().reduce(|all, part| all + separator + part).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In columns.
    pub fn width(&self) -> usize {
        width_of(&self.0)
    }

    pub fn padded(self, width: usize) -> Self {
        let missing = width.saturating_sub(self.width());
        self + Self::spaces(missing)
    }

    /// Cuts out the middle, because generated names differ at their ends.
    pub fn shortened(self, width: usize, ellipsis: &str) -> Self {
        if self.width() <= width {
            return self;
        }
        let mark = Style::Faint.of(ellipsis);
        let room = width.saturating_sub(mark.width());
        let (head, tail) = (fitting(self.0.iter(), room / 2), fitting(self.0.iter().rev(), room - room / 2));
        Self([&self.0[..head], &mark.0, &self.0[self.0.len() - tail..]].concat())
    }

    /// Breaks at spaces, and inside a word only if it is longer than a line. Gives at least one line.
    pub fn wrapped(&self, width: usize) -> Vec<Self> {
        let (mut lines, mut remainder) = (Vec::new(), self.0.as_slice());
        loop {
            let fits = fitting(remainder.iter(), width).max(1);
            if fits >= remainder.len() {
                lines.push(Self(remainder.to_vec()));
                return lines;
            }
            let space = remainder[..=fits].iter().rposition(|(_, c)| *c == ' ');
            lines.push(Self(remainder[..space.unwrap_or(fits)].to_vec()));
            remainder = &remainder[space.map_or(fits, |at| at + 1)..];
        }
    }

    /// Puts this before the first of the lines, and as many spaces before the others.
    pub fn before(self, lines: Vec<Self>) -> Vec<Self> {
        let margin = Self::spaces(self.width());
        std::iter::once(self).chain(std::iter::repeat(margin)).zip(lines).map(|(left, line)| left + line).collect()
    }

    pub(super) fn paint(&self, colour: bool) -> String {
        let end = self.0.iter().rposition(|(_, c)| *c != ' ').map_or(0, |last| last + 1);
        let mut painted = String::new();
        for run in self.0[..end].chunk_by(|a, b| a.0 == b.0) {
            let text: String = run.iter().map(|(_, c)| c).collect();
            let _ = match run[0].0 {
                style if colour && style != Style::Plain => write!(painted, "\x1b[{}m{text}\x1b[0m", style.code()),
                _ => write!(painted, "{text}"),
            };
        }
        painted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NASTY: &str = "a\x1b[2J\r\n\t\x07\x7f\u{9b}\u{202e}é日本";

    #[test]
    fn nothing_that_a_terminal_obeys_gets_through() {
        assert_eq!(Text::from(NASTY).paint(true), r"a\u{1b}[2J\r\n\t\u{7}\u{7f}\u{9b}\u{202e}é日本");
        let json = harmless_json(&serde_json::to_string(NASTY).unwrap());
        assert!(!json.chars().any(is_unsafe), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), NASTY);
    }

    #[test]
    fn wrapping_and_shortening_keep_to_the_width() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2_000 {
            let text: String = (0..random.usize(..60)).map(|_| ['a', 'b', ' ', '日'][random.usize(..4)]).collect();
            let width = random.usize(3..30);
            let lines = Text::from(&text).wrapped(width);
            assert!(lines.iter().all(|line| line.width() <= width), "{text:?} in {width}");
            assert_eq!(Text::join(lines, "").paint(false).replace(' ', ""), text.replace(' ', ""));
            assert!(Text::from(&text).shortened(width, "..").width() <= width, "{text:?} in {width}");
        }
        assert_eq!(Text::from("team/job-abcde").shortened(10, "..").paint(false), "team..bcde");
    }
}
