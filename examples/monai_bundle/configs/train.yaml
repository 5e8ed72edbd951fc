# Segments discs in synthetic images. The same file runs on any number of ranks.
imports:
  - $import numpy
  - $from instep.distributed import parallelize
  - $from instep.distributed import world

output_dir: runs/monai_bundle
epochs: 12
class_names: [background, disc]
device: $world().device

samples: >-
  $[monai.data.create_test_image_2d(32, 32, num_objs=3, rad_max=7, rad_min=3, noise_max=0.3,
  num_seg_classes=1, random_state=numpy.random.RandomState(seed)) for seed in range(75)]
dataset:
  _target_: Dataset
  # Each image has a file name, as if LoadImaged had read it.
  data: >-
    $[{'image': monai.data.MetaTensor(image[None], meta={'filename_or_obj': f'discs_{number}.png'}),
    'label': label[None]} for number, (image, label) in enumerate(@samples)]
  transform:
    _target_: EnsureTyped
    keys: [image, label]

unet:
  _target_: UNet
  spatial_dims: 2
  in_channels: 1
  out_channels: 2
  channels: [8, 16]
  strides: [2]
  num_res_units: 1
adam:
  _target_: torch.optim.Adam
  params: $@unet.parameters()
  lr: 0.01
parallel: $parallelize(@unet, @adam)
network: $@parallel[0]
optimizer: $@parallel[1]
loss:
  _target_: DiceCELoss
  to_onehot_y: true
  softmax: true

validate:
  # 11 images in 3 batches, so the ranks have unequal shares.
  dataloader:
    _target_: instep.distributed.eval_loader
    dataset: $@dataset[64:]
    batch_size: 4
  # The scores stay in "pred", for the loss. The label needs no one-hot form.
  postprocessing:
    _target_: Compose
    transforms:
      - {_target_: CopyItemsd, keys: pred, names: mask}
      - {_target_: AsDiscreted, keys: mask, argmax: true, to_onehot: 2}
  dice:
    _target_: instep.metrics.segmentation.MeanDice
    include_background: false
    output_transform: $monai.handlers.from_engine(['mask', 'label'])
  # MONAI's labels have a channel, and ignite's conventions have none.
  scores_and_classes: "$lambda output: ([s['pred'] for s in output], [s['label'][0].long() for s in output])"
  key_metric:
    mean_dice: "@validate#dice"
  additional_metrics:
    confusion:
      _target_: instep.metrics.ConfusionMatrix
      num_classes: 2
      output_transform: "@validate#scores_and_classes"
    accuracy:
      _target_: instep.metrics.Accuracy
      output_transform: "@validate#scores_and_classes"
    loss:
      _target_: instep.metrics.Loss
      loss_fn: "@loss"
      output_transform: $monai.handlers.from_engine(['pred', 'label'])
  handlers:
    - _target_: instep.handlers.EarlyStopping
      patience: 3
      score_function: mean_dice
    - _target_: instep.handlers.Checkpoint
      to_save: {model: "@network"}
      save_handler: $@output_dir + '/best'
      score_function: mean_dice
    - _target_: instep.handlers.TensorBoard
      log_dir: $@output_dir + '/logs'
      class_names: "@class_names"
    - _target_: instep.handlers.Predictions
      columns:
        image: "$lambda output: [s['image'].meta['filename_or_obj'] for s in output]"
        dice: $@validate#dice.per_sample
      path: $@output_dir + '/images.csv'
    # One of MONAI's own handlers. With the mode "callable", MONAI leaves the building to RankZero.
    - _target_: instep.handlers.RankZero
      factory:
        _target_: MetricsSaver
        _mode_: callable
        save_dir: "@output_dir"
        metrics: [mean_dice, accuracy]
        metric_details: [mean_dice]
        batch_transform: "$lambda batch: [s['image'].meta for s in batch]"
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    network: "@network"
    postprocessing: "@validate#postprocessing"
    key_val_metric: "@validate#key_metric"
    additional_metrics: "@validate#additional_metrics"
    val_handlers: "@validate#handlers"

train:
  dataloader:
    _target_: instep.distributed.train_loader
    dataset: $@dataset[:64]
    batch_size: 8
  handlers:
    - _target_: instep.handlers.Validation
      evaluator: "@validate#evaluator"
      loader: "@validate#dataloader"
    - _target_: instep.handlers.TerminateOnNan
      output_transform: $monai.handlers.from_engine(['loss'], first=True)
    - _target_: instep.handlers.TensorBoard
      log_dir: $@output_dir + '/logs'
    - _target_: instep.handlers.TextLog
    - _target_: instep.handlers.ProgressBar
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@epochs"
    train_data_loader: "@train#dataloader"
    network: "@network"
    optimizer: "@optimizer"
    loss_function: "@loss"
    train_handlers: "@train#handlers"

# This one takes the trainer, so it cannot be among the handlers that the trainer is built from.
resume:
  _target_: instep.handlers.Checkpoint
  to_save: {trainer: "@train#trainer", model: "@network", optimizer: "@optimizer"}
  save_handler: $@output_dir + '/last'
  resume: true

initialize:
  - $torch.manual_seed(0)
run:
  - $@resume.attach(@train#trainer)
  - $@train#trainer.run()
