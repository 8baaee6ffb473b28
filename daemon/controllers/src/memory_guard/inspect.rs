//! One look at a server's backends, for `doctor` and `tune`. It needs no daemon.

use std::time::Duration;

use numasteer_linux::Result;
use numasteer_linux::root::Root;
use numasteer_linux::steering::headroom::Headroom;
use numasteer_model::incident::Culprit;
use numasteer_model::memory_guard::{Footprint, Holder, LEAST_TO_END, RoomWatch};
use numasteer_model::{Bytes, Pid};

use super::family::Family;

pub fn inspect(postmaster: Pid) -> Result<Footprint> {
    let mut family = Family::new(postmaster);
    family.read_all(Bytes::ZERO)?;
    let largest = family.largest(LEAST_TO_END).first().map(|(_, pid)| *pid);
    let largest = largest.and_then(|pid| family.backend(Duration::ZERO, pid)).map(|it| Holder {
        culprit: Culprit { pid: Some(it.pid), ..Culprit::default() },
        class: None,
        size_bytes: it.size,
        workers: it.workers,
    });
    let (scope, room) = Headroom::of(&Root::live(), postmaster)?.tightest()?;
    let mut watch = RoomWatch::new(1);
    watch.look(Duration::ZERO, room, || None);
    Ok(Footprint { largest, room: watch.left_in(&scope) })
}
