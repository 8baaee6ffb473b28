//! `tune`

mod apply;
mod args;
mod layers;
mod look;
mod render;

use std::process::ExitCode;

use anyhow::Result;
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;

pub use self::args::Args;
use self::layers::Layers;
use crate::live::client;
use crate::measure::target::{ServerArgs, Target};
use crate::measure::worker;
use crate::recording::watch::require_live_host;
use crate::{CommonOptions, output};

pub fn run(args: &Args, options: &CommonOptions) -> Result<ExitCode> {
    require_live_host(options)?;
    worker::run(|| {
        let daemon = client::call_if_running::<Status>(&options.socket, &Request::Status)?;
        let layers = Layers::read(args, daemon.as_ref())?;
        let server = ServerArgs { data_dir: args.data_dir.clone(), ..ServerArgs::default() };
        if args.apply {
            let target = Target::to_watch(&server, options)?;
            apply::run(args, options, &layers, &target, daemon.as_ref())?;
        } else {
            let names_one = args.data_dir.is_some() || options.cluster.is_some();
            let target = names_one.then(|| Target::to_watch(&server, options)).transpose()?;
            let only = target.as_ref().map(|it| &it.server);
            let list = look::look(args, options, &layers, only, daemon.as_ref())?;
            output::show(options, &list, render::list_and_next_step)?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
