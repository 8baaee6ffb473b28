//! Progress and time left, on standard error.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use numasteer_model::text::printable;

pub struct Progress {
    bar: ProgressBar,
    began: Instant,
    planned: Duration,
    /// The planned time of the steps that are over, and of the one under way.
    done: Duration,
    current: Duration,
}

impl Progress {
    /// `planned` is the sum of the times that [`step`](Self::step) will be given.
    pub fn new(planned: Duration) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {percent:>3}%  {wide_msg}");
        let bar = ProgressBar::new(planned.as_secs())
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar, began: Instant::now(), planned, done: Duration::ZERO, current: Duration::ZERO }
    }

    pub fn step(&mut self, what: &str, takes: Duration) {
        self.done += std::mem::replace(&mut self.current, takes);
        // Connecting and tidying up take time too; the pace so far says how much.
        let pace = match self.done.is_zero() {
            true => {
                self.began = Instant::now();
                1.0
            }
            false => self.began.elapsed().div_duration_f64(self.done),
        };
        let left = self.planned.saturating_sub(self.done).mul_f64(pace).as_secs();
        let line = printable(&format!("{what}; {}:{:02} left", left / 60, left % 60));
        self.bar.set_position(self.done.as_secs());
        if self.bar.is_hidden() {
            let _ = writeln!(io::stderr(), "{line}");
        }
        self.bar.set_message(line);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

pub fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "numasteerctl: {}", printable(message));
}
