//! A candle module whose FFN weights stream from flash. This file is the whole integration.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Error, Module, Result, Tensor};
use pi2_sched::{Call, Config, Engine, LayerId, Pool, Stats};

/// An open pack. Its layers share one cache, one read queue and one pool of threads.
#[derive(Clone)]
pub struct Flash(Arc<Mutex<(Engine, Pool)>>);

impl Flash {
    /// Opens the pack at `path`, and fills its cache.
    ///
    /// # Errors
    /// Those of [`Engine::open`].
    pub fn open(path: &Path, config: Config) -> Result<Self> {
        let engine = Engine::open(path, &config);
        let engine = engine.map_err(|error| Error::wrap(error).with_path(path))?;
        let pool = Pool::new(candle_core::utils::get_num_threads());
        Ok(Self(Arc::new(Mutex::new((engine, pool)))))
    }

    /// The module that takes the place of a layer's MLP.
    ///
    /// # Errors
    /// If the pack has no such layer.
    pub fn ffn(&self, layer: u32) -> Result<FlashFfn> {
        let layer = LayerId(layer);
        let shape = self.lock().0.layer(layer);
        let shape = shape.ok_or(pi2_sched::Error::NoSuchLayer(layer)).map_err(Error::wrap)?;
        Ok(FlashFfn { flash: self.clone(), layer, width: shape.width })
    }

    /// What the engine has done since this was last called.
    pub fn take_stats(&self) -> Stats {
        self.lock().0.take_stats()
    }

    fn lock(&self) -> MutexGuard<'_, (Engine, Pool)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One layer's FFN. It takes a tensor of any rank and type whose last dimension is the model's width.
#[derive(Clone)]
pub struct FlashFfn {
    flash: Flash,
    layer: LayerId,
    width: usize,
}

impl Module for FlashFfn {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dims().last() != Some(&self.width) {
            candle_core::bail!("the FFN is {} wide, and the input is {:?}", self.width, x.shape());
        }
        let input = x.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        let mut output = vec![0.0; input.len()];
        let (engine, pool) = &mut *self.flash.lock();
        // An input that is longer than the engine's batch goes in several calls.
        let batch = engine.max_batch() * self.width;
        for (input, output) in input.chunks(batch).zip(output.chunks_mut(batch)) {
            engine.run(Call::new(self.layer, input), output, pool).map_err(Error::wrap)?;
        }
        Tensor::from_vec(output, x.shape(), x.device())?.to_dtype(x.dtype())
    }
}
