"""SimCLR, MoCo or BYOL on the bundled images, in a loop of your own with plain AdamW.

python -m examples.minimal moco
torchrun --nproc_per_node=2 -m examples.minimal moco

To start a project of your own, copy this file beside the flat program's.
"""

import argparse

import torch

import config
import linear_eval
import loader
import models
import networks
import utils


def evaluate(name: str, backbone: torch.nn.Module, data: loader.Data, settings: config.Config) -> None:
    bank, queries = (linear_eval.embed(backbone, split, settings, workers=0)[0] for split in (data.train, data.test))
    votes = linear_eval.knn_scores(queries, bank, data.train.labels, len(data.train.classes))
    utils.print0(f"{name}: kNN accuracy {linear_eval.accuracy(votes, data.test.labels):.1f}%")


def main(method: str, steps: int, data_name: str) -> None:
    with utils.processes(device := utils.use_device("auto")):
        settings, data = config.resolve(method, "quick", batch_size=128), loader.load(data_name)
        settings.check_batch(utils.world_size(), len(data.train))
        model = ddp_model = utils.place(models.build_method(settings), device)
        if utils.world_size() > 1:
            networks.global_batch_norm(model)
            ddp_model = torch.nn.parallel.DistributedDataParallel(model, **utils.ddp_options(model))
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], weight_decay=0.05)
        batches = loader.TrainingBatches(data.train, settings, shard=utils.my_rows(settings.batch_size))
        has_bf16 = utils.pick_precision("auto", device) == "bf16"

        evaluate("untrained", model.encoder.backbone, data, settings)
        for step, (views, _) in enumerate(batches(range(steps), device, workers=0)):
            optimizer.param_groups[0]["lr"] = utils.learning_rate(step, steps, peak=3e-3, warmup_steps=20)
            model.begin_step(settings.seed, step, epochs_done=step * settings.batch_size / len(data.train))
            with utils.autocast(device, "bf16" if has_bf16 else "fp32"):  # neither needs a GradScaler
                loss = ddp_model(views)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.after_step(progress=step / steps)  # the EMA, and MoCo's queue
            if step % max(1, steps // 4) == 0:
                utils.print0(f"step {step}: loss {loss.item():.3f}")  # of this process's rows
        evaluate("trained", model.encoder.backbone, data, settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", nargs="?", choices=["simclr", "moco", "byol"], default="simclr")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--data", dest="data_name", default="sample")
    main(**vars(parser.parse_args()))
