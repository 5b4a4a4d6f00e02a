/* All that is needed to train and run models. Kernel authors add kernel.h. */
#ifndef ANEGRAD_ANEGRAD_H
#define ANEGRAD_ANEGRAD_H

#include "base.h"
#include "checkpoint.h"
#include "device.h"
#include "diagnose.h"
#include "exchange.h"
#include "graph.h"
#include "model.h"
#include "run.h"
#include "text.h"
#include "train.h"

#endif
