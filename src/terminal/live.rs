//! Draws the same screen again and again, as `top` does.

use anyhow::Result;

use super::{Screen, Text, print};

/// Switches to the alternate screen, hides the cursor and stops long lines from folding.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// Gives the terminal back as it was when dropped.
pub struct LiveScreen(());

impl LiveScreen {
    pub fn enter() -> Result<Self> {
        print(ENTER).map(Self)
    }

    /// Overwrites each row in place, so that nothing flickers.
    pub fn draw(&self, screen: Screen, lines: &[Text]) -> Result<()> {
        let rows = (0..screen.height.unwrap_or_default()).map(|row| {
            let line = lines.get(row).map(|line| line.paint(screen.colour)).unwrap_or_default();
            format!("\x1b[{};1H\x1b[2K{line}", row + 1)
        });
        print(&rows.collect::<String>())
    }
}

impl Drop for LiveScreen {
    fn drop(&mut self) {
        print(LEAVE).ok();
    }
}
