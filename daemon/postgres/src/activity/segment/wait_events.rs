//! From a wait event's number to its name.

use numasteer_model::activity::{Wait, WaitKind};

/// Each type's events, in the order of their numbers.
pub struct WaitEvents(Vec<(&'static str, Vec<&'static str>)>);

impl WaitEvents {
    pub fn parse(listing: &'static str) -> Self {
        let of_type = |line: &'static str| {
            let (kind, events) = line.split_once(' ')?;
            Some((kind, events.split(' ').collect()))
        };
        Self(listing.lines().filter_map(of_type).collect())
    }

    /// `None` for 0, which a process has while it does not wait.
    pub fn name(&self, number: u32) -> Option<Wait> {
        // An extension's own names are not in the segment.
        let (kind, unlisted) = match number >> 24 {
            0 => return None,
            1 => (WaitKind::LwLock, Some("extension")),
            3 => (WaitKind::Lock, None),
            4 => (WaitKind::BufferPin, Some("BufferPin")),
            5 => (WaitKind::Activity, None),
            6 => (WaitKind::Client, None),
            7 => (WaitKind::Extension, Some("Extension")),
            8 => (WaitKind::Ipc, None),
            9 => (WaitKind::Timeout, None),
            10 => (WaitKind::Io, None),
            _ => (WaitKind::Unknown, None),
        };
        let events = self.0.iter().find(|(name, _)| *name == kind.name());
        let listed = events.and_then(|(_, events)| events.get((number & 0xffff) as usize).copied());
        // A minor release adds its events at the end of their type.
        let event =
            listed.or(unlisted).map_or_else(|| format!("{number:#010x}").into(), Into::into);
        Some(Wait { kind, event })
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::Layout;
    use super::*;

    #[test]
    fn a_number_has_its_versions_name_and_one_that_is_not_listed_stays_a_number() {
        let name = |major, number| {
            let events = WaitEvents::parse(Layout::of(major).unwrap().wait_events);
            events.name(number).map(|wait| wait.to_string()).unwrap_or_default()
        };
        assert_eq!(name(15, 0x0100_000b), "LWLock:XactSLRU");
        assert_eq!(name(15, 0x0a00_0000), "IO:BaseBackupRead");
        assert_eq!(name(18, 0x0a00_0000), "IO:AioIoCompletion");
        assert_eq!(name(17, 0x0100_0fff), "LWLock:extension");
        assert_eq!(name(17, 0x0a00_0fff), "IO:0x0a000fff");
        assert_eq!(name(16, 0), "");
    }
}
