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

    /// Replaces `words` with the records written since the last call.
    pub fn take(&mut self, words: &mut Vec<u64>) {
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
        words.clear();
        for (offset, bytes) in [(at, before_wrap), (0, length - before_wrap)] {
            // SAFETY: the piece lies inside the data area, records are 8-byte aligned, and the
            // kernel writes nothing between the tail and the head until the tail moves.
            words.extend_from_slice(unsafe {
                let piece = self.start.as_ptr().byte_add(self.control_bytes + offset);
                std::slice::from_raw_parts(piece.cast::<u64>(), bytes / 8)
            });
        }
        tail.store(to, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and no reference into it outlives `take`.
        let _ = unsafe { munmap(self.start, self.control_bytes + self.data_bytes) };
    }
}
