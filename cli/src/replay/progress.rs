//! The progress bar, which is drawn only on a terminal.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Returns a bar with `label` that ends at position `total`. If `total` is `None`, the bar shows a
/// byte count.
pub fn create_progress_bar(label: &'static str, total: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match total {
        Some(total) => (
            ProgressBar::new(total),
            "{msg} {wide_bar} {percent}%, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{msg} {bytes}"),
    };
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear))
}
