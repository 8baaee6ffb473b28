//! One perf event and the ring buffer that the kernel writes its samples to.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use numasteer_model::CpuId;
use perf_event_open_sys::bindings::{self, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};

use super::maps::base_page_size;

pub struct Ring {
    event: OwnedFd,
    /// The control page, followed by `data_bytes` of records.
    start: NonNull<c_void>,
    control_bytes: usize,
    data_bytes: usize,
}

impl Ring {
    /// Opens the event for every process on `cpu`, with room for at least `bytes` of records.
    pub fn open(mut attributes: perf_event_attr, cpu: CpuId, bytes: usize) -> nix::Result<Self> {
        let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attributes` is a whole, initialised structure that outlives the call.
        let fd = Errno::result(unsafe {
            perf_event_open(&mut attributes, -1, cpu.0 as i32, -1, flags)
        })?;
        // SAFETY: the kernel has just given us this descriptor, and nothing else owns it.
        let event = unsafe { OwnedFd::from_raw_fd(fd) };
        let control_bytes = base_page_size().0 as usize;
        let data_bytes = bytes.max(control_bytes).next_power_of_two();
        let length = NonZeroUsize::new(control_bytes + data_bytes).ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &event, 0) }?;
        Ok(Self { event, start, control_bytes, data_bytes })
    }

    pub fn set_enabled(&self, enabled: bool) -> nix::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the descriptor is a perf event, and neither request takes a pointer.
        Errno::result(unsafe { request(self.event.as_raw_fd(), 0) }).map(drop)
    }

    pub fn set_period(&self, nanoseconds: u64) -> nix::Result<()> {
        // The binding declares a number, but the kernel takes the address of one.
        let address = (&raw const nanoseconds).expose_provenance() as u64;
        // SAFETY: the descriptor is a perf event, and the number that it reads outlives the call.
        Errno::result(unsafe { ioctls::PERIOD(self.event.as_raw_fd(), address) }).map(drop)
    }

    /// Shows each record that was written since the last call, with its header as the first word.
    pub fn drain(&mut self, each: impl FnMut(&[u64])) {
        let control = self.start.as_ptr().cast::<perf_event_mmap_page>();
        // SAFETY: the mapping starts with this structure. Its two cursors are aligned, and the
        // kernel's protocol is to use them atomically.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*control).data_head),
                AtomicU64::from_ptr(&raw mut (*control).data_tail),
            )
        };
        let (from, to) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let length = (to.wrapping_sub(from) as usize).min(self.data_bytes);
        let at = from as usize % self.data_bytes;
        let before_wrap = length.min(self.data_bytes - at);
        let [first, second] =
            [(at, before_wrap), (0, length - before_wrap)].map(|(offset, bytes)| {
                // SAFETY: the piece lies inside the data area, records are 8-byte aligned, and the
                // kernel writes nothing between the tail and the head until the tail moves.
                unsafe {
                    let piece = self.start.as_ptr().byte_add(self.control_bytes + offset);
                    std::slice::from_raw_parts(piece.cast::<u64>(), bytes / 8)
                }
            });
        for_each_record(first, second, each);
        tail.store(to, Ordering::Release);
    }
}

/// Only the record that runs over the ring's end, from `first` into `second`, is copied.
fn for_each_record<'a>(mut first: &'a [u64], mut second: &'a [u64], mut each: impl FnMut(&[u64])) {
    while let Some(header) = first.first().or(second.first()) {
        let [.., low, high] = header.to_ne_bytes();
        let length = usize::from(u16::from_ne_bytes([low, high]) / 8).max(1);
        if let Some(record) = first.split_off(..length) {
            each(record);
        } else if let Some(end) = second.split_off(..length - first.len()) {
            each(&[first, end].concat());
            first = std::mem::take(&mut second);
        } else {
            return;
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and no reference into it outlives `drain`.
        let _ = unsafe { munmap(self.start, self.control_bytes + self.data_bytes) };
    }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn records_are_whole_wherever_the_ring_ends_and_a_torn_tail_is_dropped() {
        let records = [vec![24 << 48, 1, 2], vec![16 << 48, 3], vec![32 << 48, 4, 5, 6]];
        let words = [&records.concat()[..], &records[2][..2]].concat();
        for end in 0..=words.len() {
            let mut seen = Vec::new();
            for_each_record(&words[..end], &words[end..], |record| seen.push(record.to_vec()));
            assert_eq!(seen, records, "the ring ends after {end} words");
        }
    }
}
