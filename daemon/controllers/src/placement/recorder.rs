//! The last few observations, kept only while `numasteerctl record` asks for them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use numasteer_model::protocol::Frames;
use numasteer_model::recording::Frame;

const MOST_FRAMES: usize = 16;
const KEPT_FOR: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Recorder {
    frames: VecDeque<Frame>,
    /// The number of the frame to come. A gap in the numbers shows what a slow reader missed.
    next: u64,
    asked_at: Option<Instant>,
}

impl Recorder {
    pub fn offer(&mut self, frame: Frame, now: Instant) {
        self.next += 1;
        self.frames.push_back(frame);
        let is_wanted = self.asked_at.is_some_and(|at| now < at + KEPT_FOR);
        let kept = if is_wanted { MOST_FRAMES } else { 0 };
        self.frames.drain(..self.frames.len().saturating_sub(kept));
    }

    /// Without a number to start `from`, it gives only the next.
    pub fn frames(&mut self, from: Option<u64>, now: Instant) -> Frames {
        self.asked_at = Some(now);
        let wanted =
            self.next.saturating_sub(from.unwrap_or(self.next)).min(self.frames.len() as u64);
        let frames =
            self.frames.iter().skip(self.frames.len() - wanted as usize).cloned().collect();
        Frames { frames, next: self.next }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_kept_only_for_a_reader_and_only_a_few() {
        let (mut recorder, now) = (Recorder::default(), Instant::now());
        let mut after = |offers, from, now| {
            (0..offers).for_each(|_| recorder.offer(Frame::default(), now));
            let Frames { frames, next } = recorder.frames(from, now);
            (frames.len(), next)
        };
        assert_eq!(after(3, Some(0), now), (0, 3));
        assert_eq!(after(2, Some(4), now), (1, 5));
        assert_eq!(after(40, Some(5), now), (MOST_FRAMES, 45));
        assert_eq!(after(1, Some(45), now + KEPT_FOR), (0, 46));
    }
}
