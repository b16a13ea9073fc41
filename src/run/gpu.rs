//! Lends a GPU to replay, for its large matrix products.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use crate::case::{self, Case};
use crate::engine::device::{self, Device, DeviceKind, Task};
use crate::reference::Matrix;
use crate::replay::backend::Offloaded;
use crate::support::dtype::Dtype;
use crate::support::words::count;

type Request = (Matrix, Matrix, Sender<Result<Matrix>>);

/// A device belongs to the thread that opened it.
struct Serve(Receiver<Request>);

impl Task for Serve {
    type Output = ();

    fn run<D: Device>(self, device: &D) -> Result<()> {
        for (x, weight, answer) in self.0 {
            let product = || device.matmul(&device.upload(&x)?, &device.upload(&weight)?);
            // Whoever asked may have gone.
            let _ = answer.send(product().and_then(|y| device.download(&y)));
        }
        Ok(())
    }
}

/// `None` where `--device` finds no GPU. The GPU is opened at the first product that is worth it.
pub fn backend(case: &Case) -> Result<Option<Arc<Offloaded>>> {
    let is_found = match case.device {
        Some(case::Device::Cpu) => false,
        Some(case::Device::Cuda) => {
            device::choose(Some(DeviceKind::Cuda), Dtype::F32).map(|_| true)?
        }
        Some(case::Device::Auto) | None => device::describe_gpus().is_some(),
    };
    let requests = OnceLock::new();
    let multiply = move |x, weight| {
        let requests: &Sender<Request> = requests.get_or_init(|| {
            let (sender, receiver) = channel();
            std::thread::spawn(|| DeviceKind::Cuda.run(Dtype::F32, 0, Serve(receiver)));
            sender
        });
        let (answer, answered) = channel();
        let product = requests
            .send((x, weight, answer))
            .ok()
            .and_then(|()| answered.recv().ok());
        product.context("it could not be opened, and `difftest doctor` says why")?
    };
    Ok(is_found.then(|| Arc::new(Offloaded::new(Box::new(multiply)))))
}

pub fn notes(backend: &Offloaded) -> impl Iterator<Item = String> {
    let (products, failure) = backend.account();
    let used = (products > 0).then(|| {
        format!(
            "Replay ran {} on the GPU in f32, each checked on some rows by the naive reference.",
            count(products, "matrix product")
        )
    });
    let stopped = failure.map(|why| format!("Replay left the GPU for the CPU: {why}."));
    used.into_iter().chain(stopped)
}
