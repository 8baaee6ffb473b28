//! What a standby must leave for its primary: disk, memory, slots and senders.

use std::path::Path;

use super::Lsn;
use crate::Bytes;

/// What the primary can write between one look at the disk and the end of the copy's deletion.
const PRIMARY_MARGIN: Bytes = Bytes::mib(32);
/// For undo records and the history.
const STATE_RESERVE: Bytes = Bytes::mib(64);
const OTHER_RESERVE: Bytes = Bytes::mib(16);

/// Who else writes to the copy's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharer {
    Primary,
    StateDir,
    Nobody,
}

/// Replication slots or WAL senders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Places {
    pub most: u32,
    pub used_by_others: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub available: Bytes,
    /// Shared memory and huge pages in use on the host.
    pub shared: Bytes,
    pub primarys_segment: Bytes,
    pub standbys_segment: Bytes,
}

/// Why `more` cannot be written to a disk, if it cannot.
pub fn disk_shortage(
    free: Bytes,
    more: Bytes,
    sharer: Sharer,
    max_wal_size: Bytes,
) -> Option<String> {
    let (reserve, purpose) = match sharer {
        Sharer::Primary => (max_wal_size + PRIMARY_MARGIN, " for the primary's max_wal_size"),
        Sharer::StateDir => (STATE_RESERVE, " for numasteer's state"),
        Sharer::Nobody => (OTHER_RESERVE, ""),
    };
    (free < more + reserve).then(|| {
        let copy = (more > Bytes::ZERO).then(|| format!(" a copy takes {},", more.human()));
        let (free, copy, reserve) = (free.human(), copy.unwrap_or_default(), reserve.human());
        format!("has {free} free,{copy} and {reserve} must stay so{purpose}")
    })
}

/// A name for the space that `path` draws on, by `/proc/self/mountinfo`. Subvolumes of one btrfs,
/// and datasets of one ZFS pool, share theirs although `stat` gives each a device of its own.
pub fn space_of(mountinfo: &str, path: &Path) -> Option<String> {
    let mounts = mountinfo.lines().filter_map(|line| {
        let (mount, kind) = line.split_once(" - ")?;
        let [_, _, device, _, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let point = escapes.iter().fold(point.to_owned(), |text, (it, by)| text.replace(it, by));
        let space = match kind.strip_prefix("zfs ") {
            Some(dataset) => format!("zfs {}", dataset.split(['/', ' ']).next()?),
            None => device.to_owned(),
        };
        path.starts_with(&point).then_some((point.len(), space))
    });
    // Of two mounts on one point, the later hides the earlier.
    mounts.max_by_key(|(length, _)| *length).map(|(_, space)| space)
}

/// One of each stays free, for a real standby or a backup. Copying takes a second sender.
pub fn replication_shortage(slots: Places, senders: Places, is_copying: bool) -> Option<String> {
    let needs = [
        ("max_replication_slots", slots, 1),
        ("max_wal_senders", senders, 1 + u32::from(is_copying)),
    ];
    needs.into_iter().find_map(|(setting, Places { most, used_by_others }, needed)| {
        (used_by_others + needed >= most).then(|| {
            format!(
                "the primary's {setting} is {most} and others use {used_by_others}; the standby \
                 takes {needed}, and one must stay free"
            )
        })
    })
}

/// A segment takes memory only as it is touched, so the primary may have some still to come.
pub fn memory_shortage(memory: Memory) -> Option<String> {
    let to_come = memory.primarys_segment.saturating_sub(memory.shared);
    let needed = memory.standbys_segment + Bytes(memory.standbys_segment.0 / 10);
    (memory.available < to_come + needed).then(|| {
        format!(
            "not enough memory: {} is available, the standby takes {} and the primary has yet to \
             touch {}; lower shared_buffers in the standby's engine.settings",
            memory.available.human(),
            needed.human(),
            to_come.human()
        )
    })
}

/// Where the slot is to stand: a segment behind what the standby has `received`, since it asks for
/// whole segments, but never more than `allowance` behind the primary.
pub fn slot_position(received: Lsn, primary: Lsn, segment: Bytes, allowance: Bytes) -> Lsn {
    received.less(segment).max(primary.less(allowance)).min(primary).segment_start(segment)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subvolumes_and_datasets_of_one_pool_share_their_space() {
        let mounts = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
            2 1 0:40 /pg /srv/pg rw shared:1 - btrfs /dev/sdb rw,subvol=/pg\n\
            3 1 0:40 /copy /srv/the\\040copy rw - btrfs /dev/sdb rw,subvol=/copy\n\
            4 1 0:51 / /tank/pg rw - zfs tank/pg rw\n\
            5 1 0:52 / /tank/copy rw - zfs tank/deep/copy rw\n\
            6 1 0:53 / /pond rw - zfs pond rw\n";
        let space = |path: &str| space_of(mounts, path.as_ref()).unwrap();
        assert_eq!(space("/srv/pg/nested/main"), space("/srv/the copy/data"));
        assert_eq!(space("/tank/pg/main"), space("/tank/copy"));
        assert_ne!(space("/tank/pg"), space("/pond/copy"));
        assert_ne!(space("/srv/pg"), space("/srv/pg2"));
    }

    #[test]
    fn the_last_slot_or_sender_is_not_taken() {
        let of_four = |used_by_others| Places { most: 4, used_by_others };
        assert_eq!(replication_shortage(of_four(2), of_four(2), false), None);
        assert!(
            replication_shortage(of_four(3), of_four(0), false).unwrap().contains("slots is 4")
        );
        assert!(replication_shortage(of_four(0), of_four(2), true).unwrap().contains("takes 2"));
    }

    #[test]
    fn memory_that_the_primary_has_yet_to_touch_is_not_free() {
        let (available, segment) = (Bytes::gib(12), Bytes::gib(8));
        let with = |shared| {
            let (primarys_segment, standbys_segment) = (segment, segment);
            memory_shortage(Memory { available, shared, primarys_segment, standbys_segment })
        };
        assert!(with(Bytes::gib(1)).is_some() && with(segment).is_none());
    }

    #[test]
    fn the_slot_follows_the_standby_and_holds_no_more_than_its_allowance() {
        let at =
            |received, primary| slot_position(Lsn(received), Lsn(primary), Bytes(16), Bytes(64));
        assert_eq!([at(100, 110), at(100, 1000), at(0, 100)], [Lsn(80), Lsn(928), Lsn(32)]);
    }
}
