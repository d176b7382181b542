// Uses a training step and a layer together, and prints what the test compares with replays.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "layer.h"
#include "train.h"

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

static std::vector<float> ramp(size_t count) {
  std::vector<float> values(count);
  for (size_t at = 0; at < count; at++) values[at] = at % 7 / 8.0f;
  return values;
}

static void train() {
  std::vector<float> x = ramp(TRAIN_INPUT0_COUNT);
  std::vector<int64_t> labels(TRAIN_INPUT1_COUNT, 1), wrong(TRAIN_INPUT1_COUNT, 3);
  train_instance *model;
  float loss;
  EXPECT(train_create("train.weights", &model) == ZYXC_OK);
  for (int step = 0; step < 6; step++) {
    EXPECT(train_run(model, x.data(), wrong.data(), &loss) == ZYXC_ERROR_INDEX);
    EXPECT(std::strstr(train_error(), "index 3 is out of range"));
    EXPECT(train_run(model, x.data(), labels.data(), &loss) == ZYXC_OK);
    std::printf("%a\n", loss);
    if (step % 2) {
      EXPECT(train_save(model, "checkpoint") == ZYXC_OK);
      train_free(model);
      EXPECT(train_create("checkpoint", &model) == ZYXC_OK);
    }
  }
  EXPECT(train_save(model, "nowhere/checkpoint") == ZYXC_ERROR_FILE);
  EXPECT(train_save(model, ".") == ZYXC_ERROR_FILE);
  train_free(model);
}

static void infer(float *result) {
  std::vector<float> x = ramp(LAYER_INPUT0_COUNT), y(LAYER_OUTPUT0_COUNT);
  layer_instance *model;
  EXPECT(layer_create("train.weights", &model) == ZYXC_ERROR_FORMAT && !model);
  EXPECT(layer_create("missing", &model) == ZYXC_ERROR_FILE);
  EXPECT(layer_create(nullptr, &model) == ZYXC_ERROR_ARGUMENT);
  EXPECT(layer_run(model, x.data(), y.data()) == ZYXC_ERROR_ARGUMENT);
  layer_free(model);
  EXPECT(layer_create("layer.weights", &model) == ZYXC_OK);
  EXPECT(layer_run(model, x.data(), nullptr) == ZYXC_ERROR_ARGUMENT);
  EXPECT(layer_run(model, x.data(), x.data()) == ZYXC_ERROR_ARGUMENT);
  for (int turn = 0; turn < 20; turn++) EXPECT(layer_run(model, x.data(), y.data()) == ZYXC_OK);
  EXPECT(std::strstr(layer_error(), "output0 overlaps input0"));
  *result = y.back();
  layer_free(model);
}

int main() {
  float first, second;
  std::thread threads[] = {std::thread(train), std::thread(infer, &first), std::thread(infer, &second)};
  for (std::thread &thread : threads) thread.join();
  std::printf("%a\n%a\n", first, second);
}
