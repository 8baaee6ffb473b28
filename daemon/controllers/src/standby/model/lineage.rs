//! Whether a copy's WAL is the beginning of its primary's.
//!
//! A primary that is restored from a cold backup or a snapshot keeps its system identifier and its
//! timeline, and in time passes the copy's position with other WAL. Only the bytes can tell.

use std::fmt;

use crate::Bytes;

/// A position in the WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub timeline: u32,
    pub lsn: Lsn,
}

/// Why a copy may hold commits that its primary does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    Ahead(Bytes),
    Diverged,
    WalIsGone,
}

impl Lsn {
    /// From PostgreSQL's `16/B374D848`.
    pub fn parse(text: &str) -> Option<Self> {
        let (high, low) = text.split_once('/')?;
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        Some(Self(half(high)? << 32 | half(low)?))
    }

    pub fn beyond(self, earlier: Self) -> Bytes {
        Bytes(self.0.saturating_sub(earlier.0))
    }

    pub fn less(self, bytes: Bytes) -> Self {
        Self(self.0.saturating_sub(bytes.0))
    }

    pub fn segment_start(self, segment: Bytes) -> Self {
        Self(self.0 - self.0 % segment.0)
    }
}

impl Position {
    /// The start of the segment with this file name.
    pub fn of_segment(name: &str, segment: Bytes) -> Option<Self> {
        let part = |at: usize| u32::from_str_radix(name.get(at..at + 8)?, 16).ok();
        let lsn = (u64::from(part(8)?) << 32).checked_add(u64::from(part(16)?) * segment.0)?;
        (name.len() == 24).then_some(Self { timeline: part(0)?, lsn: Lsn(lsn) })
    }

    pub fn segment_name(self, segment: Bytes) -> String {
        let (high, low) = (self.lsn.0 >> 32, self.lsn.0 & 0xffff_ffff);
        format!("{:08X}{high:08X}{:08X}", self.timeline, low / segment.0)
    }
}

/// `history` is the history file of the primary's timeline. `is_same` says whether the two have the
/// same bytes in the copy's last segment, unless the primary no longer has that segment.
pub fn doubt(
    copy: Position,
    primary: Position,
    history: &str,
    is_same: Option<bool>,
) -> Option<Doubt> {
    let left_at = history.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.parse() == Ok(copy.timeline)).then(|| Lsn::parse(words.next()?))?
    });
    if copy.timeline != primary.timeline && left_at.is_none_or(|fork| fork < copy.lsn) {
        return Some(Doubt::Diverged);
    }
    match is_same {
        _ if copy.lsn > primary.lsn => Some(Doubt::Ahead(copy.lsn.beyond(primary.lsn))),
        Some(true) => None,
        Some(false) => Some(Doubt::Diverged),
        None => Some(Doubt::WalIsGone),
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RESTORED: &str = "as after a restore of the primary";
        match self {
            Self::Ahead(by) => write!(f, "it is {} ahead of the primary, {RESTORED}", by.human()),
            Self::Diverged => write!(f, "its WAL differs from the primary's, {RESTORED}"),
            Self::WalIsGone => f.write_str(
                "the primary has restarted, and no longer has the WAL that would show that it was \
                 not restored",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(timeline: u32, lsn: u64) -> Position {
        Position { timeline, lsn: Lsn(lsn) }
    }

    #[test]
    fn only_the_same_bytes_at_or_before_the_primarys_end_leave_no_doubt() {
        let judge = |primary, is_same| doubt(at(1, 500), at(1, primary), "", is_same);
        assert_eq!([judge(500, Some(true)), judge(900, Some(true))], [None, None]);
        assert_eq!(judge(400, Some(true)), Some(Doubt::Ahead(Bytes(100))));
        assert_eq!(judge(900, Some(false)), Some(Doubt::Diverged));
        assert_eq!(judge(900, None), Some(Doubt::WalIsGone));
    }

    #[test]
    fn a_timeline_that_forked_before_the_copys_end_has_diverged() {
        let history = "1\t0/200\tbefore 2026-03-01\n\n3\t0/300\tno recovery target specified\n";
        let judge = |copy| doubt(copy, at(4, 0x900), history, Some(true));
        assert_eq!([judge(at(1, 0x200)), judge(at(3, 0x280))], [None, None]);
        for copy in [at(1, 0x201), at(2, 0x100), at(5, 0x100)] {
            assert_eq!(judge(copy), Some(Doubt::Diverged));
        }
    }

    #[test]
    fn a_segments_name_gives_its_start() {
        let (name, size) = ("000000070000000200000003", Bytes::mib(16));
        assert_eq!(Position::of_segment(name, size), Some(at(7, 0x2_0300_0000)));
        assert_eq!(at(7, 0x2_0300_0042).segment_name(size), name);
        assert_eq!(Position::of_segment(&format!("{name}.partial"), size), None);
    }
}
