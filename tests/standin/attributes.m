/* modelAttributes, as the framework spells it. */
#import "standin/objects.h"

static id size_of(size_t value) {
    return settings.garble == 2 ? [NSString stringWithFormat:@"%zu", value] : (id)NUMBER_OF(value);
}

static NSDictionary *describe(const tensor *port) {
    NSMutableDictionary *entry = [NSMutableDictionary dictionary];
    [entry setObject:STRING_OF(port->name) forKey:@"Name"];
    [entry setObject:STRING_OF(port->name) forKey:@"Symbol"];
    [entry setObject:port->element_bytes == 1 ? @"Int8" : @"Float16" forKey:@"Type"];
    [entry setObject:size_of(port->batches) forKey:@"Batches"];
    [entry setObject:size_of(port->channels) forKey:@"Channels"];
    [entry setObject:size_of(1) forKey:@"Depth"];
    [entry setObject:size_of(port->height) forKey:@"Height"];
    [entry setObject:size_of(port->width) forKey:@"Width"];
    [entry setObject:size_of(1) forKey:@"Interleave"];
    [entry setObject:size_of(port->channels) forKey:@"PlaneCount"];
    [entry setObject:size_of(port->row_stride) forKey:@"RowStride"];
    [entry setObject:size_of(port->plane_stride) forKey:@"PlaneStride"];
    [entry setObject:size_of(port->batch_stride) forKey:@"DepthStride"];
    [entry setObject:size_of(port->batch_stride) forKey:@"BatchStride"];
    return entry;
}

/* One direction of one procedure. Its names go on the end of the program's symbols. */
static void list_ports(const tensor *ports, size_t count, NSMutableArray *symbols, NSMutableArray *indices,
                       NSMutableArray *live) {
    for (size_t listed = 0; listed < count; listed++) {
        const tensor *port = ports;
        while (port->symbol != [symbols count])
            port++;
        [symbols addObject:STRING_OF(port->name)];
        [indices addObject:NUMBER_OF(port->symbol)];
        [live addObject:describe(port)];
    }
}

NSDictionary *attributes_of(const program *loaded) {
    if (!loaded) return [NSDictionary dictionary];
    NSMutableArray      *inputs = [NSMutableArray array], *outputs = [NSMutableArray array];
    NSMutableArray      *procedures = [NSMutableArray array], *statuses = [NSMutableArray array];
    NSMutableDictionary *numbers = [NSMutableDictionary dictionary];
    for (size_t i = 0; i < loaded->n_procedures; i++) {
        const procedure *each         = &loaded->procedures[i];
        size_t           n_inputs     = each->func->inputs.count;
        NSMutableArray  *inputIndices = [NSMutableArray array], *outputIndices = [NSMutableArray array];
        NSMutableArray  *liveInputs = [NSMutableArray array], *liveOutputs = [NSMutableArray array];
        list_ports(each->tensors, n_inputs, inputs, inputIndices, liveInputs);
        list_ports(each->tensors + n_inputs, each->func->outputs.count, outputs, outputIndices, liveOutputs);
        NSDictionary *entry =
            [NSDictionary dictionaryWithObjectsAndKeys:NUMBER_OF(i), @"ANEFModelProcedureID", inputIndices,
                                                       @"ANEFModelInputSymbolIndexArray", outputIndices,
                                                       @"ANEFModelOutputSymbolIndexArray", nil];
        NSDictionary *status =
            [NSDictionary dictionaryWithObjectsAndKeys:STRING_OF(each->name), @"Name", liveInputs,
                                                       @"LiveInputList", liveOutputs, @"LiveOutputList", nil];
        [numbers setObject:NUMBER_OF(i) forKey:STRING_OF(each->name)];
        [procedures insertObject:entry atIndex:settings.shuffle ? 0 : i];
        [statuses insertObject:status atIndex:settings.shuffle ? 0 : i];
    }
    NSMutableDictionary *description = [NSMutableDictionary dictionary];
    [description setObject:inputs forKey:@"kANEFModelInputSymbolsArrayKey"];
    [description setObject:outputs forKey:@"kANEFModelOutputSymbolsArrayKey"];
    [description setObject:procedures forKey:@"ANEFModelProcedures"];
    if (settings.garble != 1) [description setObject:numbers forKey:@"kANEFModelProcedureNameToIDMapKey"];
    return [NSDictionary dictionaryWithObjectsAndKeys:description, @"ANEFModelDescription", statuses,
                                                      @"NetworkStatusList", nil];
}
